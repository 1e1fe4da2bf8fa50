add_executable(scatter scatter.c)
