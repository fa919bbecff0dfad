"""Try many settings of the four VINC-S weights."""
