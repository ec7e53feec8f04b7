"""What OpenAI's Responses and Anthropic's Messages share. Both APIs describe a turn as a list of typed blocks."""
