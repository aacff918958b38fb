"""The commands as typed functions, which `windtunnel` exports. Each returns the result that `--json` would print."""
