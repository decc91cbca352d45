return require("fragile").value_of "answer:42"
