# The wording of a searcher that was trained elsewhere, for s3.py. Put that model's own text here, and run:
#   python eval.py --config s3_cpu model=THE_SEARCHER harness.wording=examples/searcher_wording.yml
system: ""
prompt: |
  Gather sources for this question: $question
  Mark up to $select useful ones as <important_info>[1]</important_info>. Ask for more with
  <query>{"query": "..."}</query>, or end with <search_complete>True</search_complete>.
  $results
results: "\n\n<information>$passages</information>\n\n"
passage: "Source $number, $title: $text"
continued: true
