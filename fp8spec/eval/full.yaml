# quick, and the public tasks that FP8 models are usually published with.
version: 1
tasks:
  - wikitext
  - lambada_openai
  - arc_easy
  - arc_challenge
  - hellaswag
  - piqa
  - winogrande
  - {name: gsm8k, filter: flexible-extract}  # small models seldom copy the "####" that strict-match needs
