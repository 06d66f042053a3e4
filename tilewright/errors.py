"""The errors that a user can cause. The CLI prints them without a traceback."""


class Error(Exception):
    """The base of every error that Tilewright raises on purpose."""


class ProgramError(Error):
    """A TIR program is malformed, or cannot be compiled."""


class ScriptError(ProgramError):
    """Script text does not describe a program."""


class ScheduleError(Error):
    """A schedule step was refused. The schedule is unchanged."""


class ModelError(Error):
    """A model or module file is missing, corrupt or unsupported."""


class ShapeError(ModelError):
    """An operator of a model can never take the shapes that it is given."""


class UndecidedError(ModelError):
    """A model's loop structure hangs on the values of its inputs, and none were given."""


class ArgumentError(Error):
    """An argument or input has the wrong name, shape, dtype or value."""


class ExecutionError(Error):
    """A program stopped while running, as on an index out of range."""


class DeviceError(Error):
    """There is no GPU to use: its driver, its Python package or the device itself is missing."""


class RPCError(Error):
    """A device could not be reached, or could not do a job."""
