"""The array libraries: buffers in and out of the engines, and automatic derivatives."""
