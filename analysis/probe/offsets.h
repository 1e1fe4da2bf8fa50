/* Places in struct context, which gs points to. entry.S shares them. */
#ifndef BENTO_OFFSETS_H
#define BENTO_OFFSETS_H

#define AT_REGISTER(number) (8 * (number))
#define AT_STATUS_FLAGS 128
#define AT_RESUME 136
#define AT_STACK 144
#define AT_SELF 152
#define AT_PENDING 160
#define AT_RARE_FLAGS 164

/* No system call returns this: a signal has to be delivered first, and the call made again. */
#define INTERRUPTED (-513)

#define TRAP_FLAG 0x100
#define DIRECTION_FLAG 0x400
#define ALIGNMENT_FLAG 0x40000

#endif
