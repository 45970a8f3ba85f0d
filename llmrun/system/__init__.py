"""What llmrun needs of the operating system. It may use only `errors`."""
