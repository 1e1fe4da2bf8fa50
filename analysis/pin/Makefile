# `bento trace --engine pin` runs this in an empty folder, where `analysis` leads to the sources.
CONFIG_ROOT := $(PIN_ROOT)/source/tools/Config
include $(CONFIG_ROOT)/makefile.config

INCLUDES := -Ianalysis/probe -Ianalysis/recorder

bento_pin.so: bento_pin.o probe.o
	$(LINKER) $(TOOL_LDFLAGS) $(LINK_EXE)$@ $^ $(TOOL_LPATHS) $(TOOL_LIBS)

bento_pin.o: analysis/pin/bento_pin.cpp
	$(CXX) $(TOOL_CXXFLAGS) $(INCLUDES) $(COMP_OBJ)$@ $<

probe.o: analysis/probe/probe.c
	$(CC) -O2 -fPIC -ffreestanding -fno-stack-protector -DPROBE_UNDER_PIN $(INCLUDES) -c -o $@ $<
