"""What a GPU would refuse, or would get wrong with no error. `NotCapturable` is another."""


class MixedDevices(RuntimeError):
    """One call got tensors of the host and of the device."""


class MovedBuffer(RuntimeError):
    """A graph holds the address of a buffer that the engine no longer uses."""
