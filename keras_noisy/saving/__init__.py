"""Internal: writes files safely, and reads those of every release."""

from keras_noisy.saving._agent_files import (
    ASSET,
    add_asset,
    embed,
    embedded,
    read_agent,
    write_agent,
    writing,
)
from keras_noisy.saving._atomic import atomic_path
from keras_noisy.saving._state_file import (
    FORMAT_VERSION,
    ByteRows,
    DamagedFileError,
    OtherKindError,
    newer_format_error,
    read_archived_state,
    read_state,
    write_state,
)
