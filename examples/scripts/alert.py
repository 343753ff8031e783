"""Post a watched job's bad news to a webhook, such as Slack's or Mattermost's.

tail -n 0 -F events.jsonl | python alert.py URL
"""

import json
import sys
import urllib.request

for line in sys.stdin:
    if not line.startswith('{"trainmem":'):  # so it can also read the job's whole log
        continue
    event = json.loads(line)
    if not event.get("passed"):
        body = json.dumps({"text": f"{event['record']}: {event['text']}"}).encode()
        request = urllib.request.Request(sys.argv[1], body, {"Content-Type": "application/json"})
        urllib.request.urlopen(request, timeout=30).close()
