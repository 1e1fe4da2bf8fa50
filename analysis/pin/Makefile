# `bento trace --engine pin` runs this in an empty folder, where `analysis` leads to the sources.
CONFIG_ROOT := $(PIN_ROOT)/source/tools/Config
include $(CONFIG_ROOT)/makefile.config

bento_pin.so: bento_pin.o
	$(LINKER) $(TOOL_LDFLAGS) $(LINK_EXE)$@ $^ $(TOOL_LPATHS) $(TOOL_LIBS)

bento_pin.o: analysis/pin/bento_pin.cpp
	$(CXX) $(TOOL_CXXFLAGS) $(COMP_OBJ)$@ $<
