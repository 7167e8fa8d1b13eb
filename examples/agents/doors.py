"""An agent on the OpenAI Agents SDK (pip install openai-agents). It learns to take the door that is not locked."""

from agents import Agent, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
from openai import AsyncOpenAI

# The SDK would send its traces to OpenAI.
set_tracing_disabled(True)


async def play(base_url, api_key, model, rooms):
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        walker = Agent("Walker", instructions="Name the open door.", model=OpenAIChatCompletionsModel(model, client))
        history, passed, news = [], 0, ""
        for room in rooms.split():
            first, second, locked = room.split("/")
            sight = f"{news}Doors: {first}, {second}. The {locked} one is locked."
            result = await Runner.run(walker, [*history, {"role": "user", "content": sight}])
            history = result.to_input_list()
            named = {first, second} & set(result.final_output.lower().replace(".", " ").replace(",", " ").split())
            opened = named == {first, second} - {locked}
            passed, news = passed + opened, "It opens. " if opened else "No. "
    return passed / len(rooms.split())
