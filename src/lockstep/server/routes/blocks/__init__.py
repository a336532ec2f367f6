"""What the Messages and Responses APIs share. Both speak in *blocks*: typed pieces of reasoning, text and calls."""
