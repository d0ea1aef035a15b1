# The tasks of `full`, cut down for SmolLM2 on a CPU. Use it with --limit, after `quick`.
version: 1
text: false
speculation: false
tasks:
  - {name: wikitext, max_tokens: 128}
  - lambada_openai
  - arc_easy
  - arc_challenge
  - hellaswag
  - piqa
  - winogrande
  # Only to show that it runs: generating is slow on a CPU, and without `chat` these models often answer nothing.
  - {name: gsm8k, filter: flexible-extract, shots: 1, max_tokens: 128, limit: 4}
