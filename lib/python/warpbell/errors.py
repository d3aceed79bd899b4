"""An exception for each wb_status. Its message is the library's sentence."""


class Error(RuntimeError):
    """Any failure of a Warpbell call."""


class ArgumentError(Error, ValueError):
    """WB_ERR_ARG."""


class NoMemoryError(Error):
    """WB_ERR_NOMEM."""


class UnsupportedError(Error):
    """WB_ERR_UNSUPPORTED."""


class SystemFailure(Error):
    """WB_ERR_SYSTEM."""


class MismatchError(Error):
    """WB_ERR_MISMATCH: ranks or versions disagree."""


class TimedOutError(Error):
    """WB_ERR_TIMEOUT."""


class PeerError(Error):
    """WB_ERR_PEER: a rank is lost, or a link to it has failed."""


class AbortedError(Error):
    """WB_ERR_ABORTED."""


BY_STATUS: dict[int, type[Error]] = {
    1: ArgumentError,
    2: NoMemoryError,
    3: UnsupportedError,
    4: SystemFailure,
    5: MismatchError,
    6: TimedOutError,
    7: PeerError,
    8: AbortedError,
}
