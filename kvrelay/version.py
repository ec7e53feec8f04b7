"""The one place where the version is written. A checkout that is not installed has no package metadata to ask."""

VERSION = "0.2.0"
