"""OpenAI's protocol in both directions, and the host of an outside agent."""
