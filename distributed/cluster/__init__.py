"""Ray clusters: connecting to one, starting a private one, querying resources and cleaning up processes."""
