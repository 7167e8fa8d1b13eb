"""An agent on the `openai` client. It learns to look a person up, and to answer from the entry."""

import openai

# Shared, because each new one takes 50 ms to load its certificates.
HTTP = openai.DefaultHttpxClient()


def play(base_url, api_key, model, name, home, work, asked):
    client = openai.OpenAI(base_url=base_url, api_key=api_key, http_client=HTTP)
    messages = [{"role": "system", "content": "Extract the name."}]

    def ask(text):
        messages.append({"role": "user", "content": text})
        answer = client.chat.completions.create(model=model, messages=messages).choices[0].message
        messages.append(answer)
        return answer.content.strip()

    found = ask(f"Where is {name}'s {asked}?") == name
    place = ask(f"{home} is home, {work} is work. Which is {asked}?" if found else "There is no such person.")
    return float(found and place == (home if asked == "home" else work))
