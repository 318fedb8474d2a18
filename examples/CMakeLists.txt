# Programs that use only the public API.
