"""Conversations as text: messages and chat templates."""
