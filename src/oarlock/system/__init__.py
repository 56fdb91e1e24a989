"""What Oarlock asks of the operating system: every ctypes call, and each call that a build may lack."""
