"""Tool calls as models write them. A replica's chat route and episodes both read them through `parser.CallParser`."""
