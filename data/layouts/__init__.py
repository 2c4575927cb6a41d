"""Binary layouts that the compiler writes and the device reads."""
