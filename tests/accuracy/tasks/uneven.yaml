group: uneven
task: [say, few]
aggregate_metric_list: [{metric: exact_match, weight_by_size: false}]
