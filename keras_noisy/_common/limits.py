"""Refuses a size that would run out of memory, before anything is allocated."""

#: The most that the dense kernels of one default network may take. Training holds several copies.
NETWORK_BYTES = 1_000_000_000
#: The most that the steps of one rollout may take. An update holds several copies.
ROLLOUT_BYTES = 1_000_000_000


def require_within(limit: int, size: int, what: str, way_on: str) -> None:
    if size > limit:
        raise ValueError(
            f"{what} would take {size:,} bytes ({size / 1e9:,.1f} GB), and the limit is "
            f"{limit / 1e9:g} GB. {way_on}"
        )
