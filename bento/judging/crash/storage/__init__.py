"""The storage model: which writes a crash can lose, what each depends on, and the images."""
