"""The largest inputs that are read. Each is far above real use, and is checked before the work that it bounds."""

from gpufleet.translate.amounts import MOST_GPUS_IN_A_NODE as MOST_GPUS_IN_A_NODE

MOST_BYTES = 2 * 2**30  # of a file, once it is unzipped
MOST_EXPANSION = 200  # a compressed file's content over its size
ALWAYS_UNPACKED_BYTES = 64 * 2**20  # content up to this size is read at any ratio
MOST_YAML_BYTES = 64 * 2**20  # also with its aliases written out
MOST_YAML_VALUES = 2_000_000  # in a file that people write, and added by aliases to any other
LONGEST_LINE = 2**20  # bytes
LONGEST_VALUE = 200  # characters in a number, a date or a length of time
MOST_ROWS = 20_000_000
MOST_COLUMNS = 2_000
MOST_CELLS = 500_000_000
DEEPEST = 100  # levels of JSON or YAML
MOST_INCLUDES = 1_000
MOST_NODES = 1_000_000  # in a fleet, and names in a host list
