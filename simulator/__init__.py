"""The machine: its operator library, its host runtime and the device."""
