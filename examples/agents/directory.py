"""An agent on the `openai` client. It learns to look a person up, and to answer from the entry."""

import openai

RULES = "You answer with one word."


def play(base_url, api_key, model, name, home, office, asked):
    messages = [{"role": "system", "content": RULES}]
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:

        def ask(text):
            messages.append({"role": "user", "content": text})
            answer = client.chat.completions.create(model=model, messages=messages).choices[0].message
            messages.append(answer)
            return answer.content.strip(" \n.")

        found = ask(f"Where does {name} {asked}? First say whom to look up.") == name
        city = ask(f"{name} lives in {home} and works in {office}. Which city?" if found else "Not found. Which city?")
    return (found + (city == (home if asked == "live" else office))) / 2
