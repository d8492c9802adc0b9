"""An OpenAI Agents SDK agent with a sub-agent. It imports nothing of nanocapo's.

python train.py --config examples/agents_sdk.yaml
"""

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

set_tracing_disabled(True)  # or the SDK sends its traces to OpenAI


async def answer(question: str, base_url: str, api_key: str) -> str:
    client = AsyncOpenAI(base_url=base_url, api_key=api_key)

    @function_tool
    async def search(query: str) -> str:
        """Search the library."""
        found = await client.post("/search", body={"query": query, "k": 1}, cast_to=dict[str, list])
        return "\n".join(passage["text"] for passage in found["passages"]) or "No results."

    researcher = Agent(
        name="Researcher",
        instructions="Search, then report what you found.",
        model=OpenAIChatCompletionsModel("researcher", client),
        tools=[search],
    )
    lead = Agent(
        name="Lead",
        instructions="Have the question researched, then answer in a few words.",
        model=OpenAIChatCompletionsModel("central", client),
        tools=[researcher.as_tool("research", "Look something up.", max_turns=3)],
    )
    return (await Runner.run(lead, question, max_turns=3)).final_output
