"""Agents: programs that speak the OpenAI API, each episode at an address of its own. docs/agents.md describes them."""
