"""Messages, chat templates and the parsing of tool calls."""
