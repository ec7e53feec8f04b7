"""Anthropic's Messages API, as a translation to and from kvrelay's own request and answer."""
