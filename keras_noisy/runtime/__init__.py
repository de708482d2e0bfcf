"""Internal: runs graphs fast."""

from keras_noisy._common.interrupts import compiling, uninterrupted, watching
from keras_noisy.runtime._burst import Arrays, BurstRunner, Keyed, NonFiniteUpdateError, Tensors
from keras_noisy.runtime._compiling import (
    PlacedFunction,
    as_tensors,
    keras_allows_xla,
    on_arrays,
    op_types,
    suits_xla,
    trace,
    trace_side_by_side,
    uses_cudnn,
    written,
)
from keras_noisy.runtime._devices import HOST, beside, device_for, device_of, is_cpu
from keras_noisy.runtime._fast_function import FastFunction
from keras_noisy.runtime._forks import claim_process, require_own_process
from keras_noisy.runtime._options import CompileOptions, Mode
from keras_noisy.runtime._packing import Packing, flatten
from keras_noisy.runtime._snapshot import Snapshot, WeightsVersion
