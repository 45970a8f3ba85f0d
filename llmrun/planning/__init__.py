"""Makes a Plan in a child process: `profile` measures, and `search` decides. It may use `store` and `native`."""
