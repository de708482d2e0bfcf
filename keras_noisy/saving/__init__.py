"""Internal: writes files safely, and reads those of every release."""

from keras_noisy.saving._agent_files import (
    ASSET,
    Contents,
    add_asset,
    embed,
    embedded,
    read_agent,
    write_agent,
    writing,
)
from keras_noisy.saving._atomic import atomic_path
from keras_noisy.saving._migrate import (
    FORMAT_VERSION,
    SCREEN_ENCODER_OF_FORMAT_1,
    has_nature_network,
    has_new_layers,
    has_parts_apart,
    migrate_asnet_config,
    migrate_blur,
    migrate_build_config,
    migrate_compile_config,
    migrate_config,
    migrate_standardize_config,
    migrate_statistics,
    missing_sigma_columns,
    note_default_network,
    note_outside_layers,
    require_background,
    runs_without_ids,
)
from keras_noisy.saving._state_file import (
    ByteRows,
    DamagedFileError,
    OtherKindError,
    read_archived_state,
    read_state,
    write_state,
)
