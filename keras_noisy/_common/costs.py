"""How a teacher's costs are compared and capped. Stored labels and the losses must agree on it."""

#: Float32 costs that differ by no more than this share of the cheapest differ only by rounding.
FLOAT32_ROUNDING = 1e-6
#: Without a dead-end cost, a dead end or an illegal action costs this, or twice the highest finite
#: cost if that is more.
LEAST_CAP = 500.0
