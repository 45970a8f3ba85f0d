"""Conversations as text: messages, chat templates, and the tool calls and reasoning in replies."""
