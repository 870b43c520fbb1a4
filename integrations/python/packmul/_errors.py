"""The exceptions for failures that Python has no class for."""


class Error(Exception):
    """The base of packmul's own exceptions. Wrong arguments raise Python's usual ones."""


class BadFileError(Error, ValueError):
    """A file is damaged, incomplete, or not a model."""


class UnsupportedError(Error):
    """The request is valid, but beyond this release or this device."""


class DeviceError(Error, RuntimeError):
    """A device or its driver failed."""


class NoDeviceError(DeviceError):
    """There is no such device, or no driver for it."""


class DeviceMemoryError(DeviceError, MemoryError):
    """The device is out of memory."""


class DeviceLostError(DeviceError):
    """The context is of no more use. A new one may work."""


_CLASS_OF_STATUS: dict[int, type[Exception]] = {
    1: ValueError,
    2: ValueError,  # An unknown name. Calls that look up files or tensors have their own class.
    3: OSError,
    4: BadFileError,
    5: UnsupportedError,
    6: NoDeviceError,
    7: MemoryError,
    8: DeviceMemoryError,
    9: DeviceLostError,
    10: DeviceError,
}


def exception_class(status: int) -> type[Exception]:
    return _CLASS_OF_STATUS.get(status, Error)
