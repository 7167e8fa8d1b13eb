"""An agent on the OpenAI Agents SDK (pip install openai-agents). It learns to take each room's open door."""

import ssl

from agents import Agent, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
from openai import AsyncOpenAI, DefaultAsyncHttpxClient

# The SDK would send its traces to OpenAI.
set_tracing_disabled(True)
# Shared, because each new one takes 50 ms to load its certificates.
TLS = ssl.create_default_context()


async def play(base_url, api_key, model, rooms):
    connection = DefaultAsyncHttpxClient(verify=TLS)
    async with AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=connection) as client:
        walker = Agent("Walker", instructions="Name the open door.", model=OpenAIChatCompletionsModel(model, client))
        history, passed = [], []
        for open_door in rooms.split():
            sight = f"{open_door} is open. The rest are locked."
            result = await Runner.run(walker, [*history, {"role": "user", "content": sight}])
            history = result.to_input_list()
            passed.append(result.final_output.strip() == open_door)
    return sum(passed) / len(passed)
