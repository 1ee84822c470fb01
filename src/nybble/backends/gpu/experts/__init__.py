"""The products of a mixture of experts. The choices never leave the device."""
