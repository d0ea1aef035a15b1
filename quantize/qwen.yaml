# fp8spec quantize Qwen/Qwen3-32B --draft Qwen/Qwen3-1.7B --recipe quantize/qwen.yaml -o qwen-fp8
# fp8spec quantize Qwen/Qwen2.5-72B-Instruct --draft Qwen/Qwen2.5-3B-Instruct --recipe quantize/qwen.yaml -o qwen-fp8
version: 1
scheme: ptpc
calibration:
  source: Salesforce/wikitext
  subset: wikitext-2-raw-v1
  samples: 64
  length: 2048
