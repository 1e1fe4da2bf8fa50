"""Running a program: the launch, its private files, tracers and events. It judges nothing."""
