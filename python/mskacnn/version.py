"""The release, which every result records. Reading it from the installed metadata would slow each start."""

VERSION = "0.3.0.dev0"
