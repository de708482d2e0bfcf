"""Finds every place where an agent's observations are scaled."""

import numpy as np

from keras_noisy.layers import Standardize, SubtractBackground
from keras_noisy.networks import Networks, has_units, layers_of
from keras_noisy.scaling import _refusals as refusals
from keras_noisy.scaling._background import BackgroundInput
from keras_noisy.scaling._folded import FoldedInput
from keras_noisy.scaling._observations import Entries, ObservationHistory
from keras_noisy.scaling._standardized import StandardizedInput
from keras_noisy.scaling._wiring import Wiring


class InputScaling:
    """The `Standardize` layers of some networks, and the layers that get raw entries.

    Args:
        networks: All of an agent's.
        setting: Its `normalize_observations`.

    Attributes:
        history: `None` if there is nothing to scale.
    """

    def __init__(self, networks: Networks, setting: bool | str) -> None:
        self.standardized: list[StandardizedInput] = []
        self.folded: list[FoldedInput] = []
        self.history: ObservationHistory | None = None
        self._raw: list[Wiring] = []
        spaces = networks.spaces
        leaves = list(networks.standardizers) or [
            index
            for index, leaf in enumerate(spaces.leaves)
            if has_units(leaf) and leaf is not spaces.mask_leaf
        ]
        if setting is False or not leaves:
            return
        entries = Entries(spaces, leaves)
        wirings = []
        for network in networks.online.values():
            # A model that checks its space, as an ASNet does, knows what its inputs mean.
            if network.inputs is not None and not hasattr(network.model, "check_space"):
                layers = list(networks.standardizers.values())
                wirings.append(
                    Wiring(network, layers or layers_of(Standardize, network.model), entries)
                )
        every = {id(layer): layer for wiring in wirings for layer in wiring.layers}
        for layer in every.values():
            if layer.trainable:
                users = [wiring for wiring in wirings if layer in wiring.layers]
                has_background = isinstance(layer, SubtractBackground)
                site_class = BackgroundInput if has_background else StandardizedInput
                self.standardized.append(site_class(layer, users))
        self._raw = [wiring for wiring in wirings if len(wiring.layers) < len(leaves)]
        readers = {id(x.affine.layer): x for wiring in self._raw for x in wiring.raw_readers()}
        self.folded = [FoldedInput(reader) for reader in readers.values()]
        if self.standardized or self._raw:
            self.history = ObservationHistory(entries)

    def require_learnable(self, new_models: list[object]) -> None:
        """Refuses units that no scaling reaches, for the models that have learned nothing."""
        history = self.history
        if history is None:
            return
        covered = [fold.members.ravel() for fold in self.folded if fold.is_movable]
        for site in self.standardized:
            if site.entries is not None:
                covered.append(site.entries.ravel())
                if site.input_dtype == "float32" and site.wirings[0].network.model in new_models:
                    members = site.entries.reshape(1, -1)
                    refusals.require_digits(history, members, site.input_dtype)
        for fold in self.folded:
            if not fold.is_inherited:
                refusals.require_digits(history, fold.members, fold.affine.layer.compute_dtype)
                refusals.require_centre(history, fold)
        for wiring in self._raw:
            if wiring.network.model in new_models:
                known = np.concatenate([[], *covered])
                refusals.require_reach(history, wiring.network, known, self.folded)
