"""Whether an image is sound: the user's checker, or restarts on the rest of a script."""
