return require("fragile").value_of "no colon here"
