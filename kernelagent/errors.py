"""The failures that a user can act on. Their text says what happened and what to do next."""


class KernelAgentError(Exception):
    """The base of every error that kernelagent raises on purpose."""

    exit_code = 2


class UsageError(KernelAgentError):
    """A wrong option, setting or file."""


class TaskError(UsageError):
    """The task is broken, or no verdict on it could be trusted."""


class EndpointError(KernelAgentError):
    """The LLM endpoint failed. The run can be resumed."""

    exit_code = 4


class MachineError(KernelAgentError):
    """The machine failed, or lacks something. The run can be resumed."""

    exit_code = 4
