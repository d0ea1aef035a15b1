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
  - {name: gsm8k, filter: flexible-extract, shots: 1, max_tokens: 128}  # with no example, answers run past the limit
