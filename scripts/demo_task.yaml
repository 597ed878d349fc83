# For lm_eval: how likely the model finds the demo's own answers. Unlike a public task, it needs no download.
task: demo
dataset_path: json
dataset_kwargs:
  data_files: scripts/demo_chats.jsonl
test_split: train
output_type: loglikelihood
description: "{{messages[0].content}}"
doc_to_text: "{{messages[-2].content}}"
doc_to_target: "{{messages[-1].content}}"
metric_list:
  - {metric: perplexity, aggregation: perplexity, higher_is_better: false}
  - {metric: acc, aggregation: mean, higher_is_better: true}
