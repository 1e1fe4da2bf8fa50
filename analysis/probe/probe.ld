/* One position-independent segment that starts with the entry. bento copies it into programs. */
ENTRY(probe_entry)
PHDRS { all PT_LOAD FLAGS(5); }
SECTIONS {
    . = 0x1000;
    .text : { *(.text.entry) *(.text .text.*) *(.rodata .rodata.*) } :all
    /* A store into a line that holds code would throw the decoded instructions away. */
    .data ALIGN(64) : { *(.data .data.*) *(.bss .bss.*) . = ALIGN(64); } :all
    /DISCARD/ : { *(.eh_frame) *(.note*) *(.comment) }
}
